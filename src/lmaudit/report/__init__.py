"""Tables, figures and pages. Formatting only: nothing here computes a result."""
