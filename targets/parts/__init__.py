"""What every family lowers alike."""
