"""`mindgap check`: what an update lost, whether that is within limits, why it happened, and the pages that say so."""
