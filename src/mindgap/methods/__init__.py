"""What a strategy is made of, in plain torch: streams, memories, losses, LPR, schedules and read-outs."""
