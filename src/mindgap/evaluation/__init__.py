"""Getting a network's answers on the test rows, and the probes' numbers and figures."""
