"""What each chip runs whole."""
