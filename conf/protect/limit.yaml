# Shortens any update that would move the logits of the memory's examples too far.

max_move: 0.05  # The largest allowed move of the logits in one update, as a fraction of their spread.
