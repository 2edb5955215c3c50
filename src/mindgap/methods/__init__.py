"""What a strategy is made of, in plain torch: streams, memories, losses, LPR, protections, schedules and read-outs."""
