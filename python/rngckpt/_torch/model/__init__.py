"""What a rank's model holds that its `state_dict` leaves out."""
