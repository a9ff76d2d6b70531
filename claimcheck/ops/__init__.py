"""What an operator does to a deployed stage. The commands format what these return."""
