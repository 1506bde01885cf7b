"""How arguments are converted, and which are refused at the call."""
