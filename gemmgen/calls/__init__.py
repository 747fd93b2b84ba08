"""From a call's arguments to a launch: operands, Problem, configuration, kernel."""
