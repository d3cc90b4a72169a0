"""Pure state machines. Time comes in as an argument, and decisions come out."""
