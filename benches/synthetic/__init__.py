"""Large inputs made of random numbers, written once and kept."""
