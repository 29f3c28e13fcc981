"""The one walk of a program's objects: what they hold, what training has changed of that, and putting it back."""
