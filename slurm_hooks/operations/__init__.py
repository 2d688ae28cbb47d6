"""What an operator does by hand: install, look for what is miswired, diagnose, try the demo."""
