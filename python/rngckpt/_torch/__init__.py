"""What the integrations share of torch. Only `ranks` and `tracking` can be imported without it."""
