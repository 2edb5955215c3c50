max_move: 0.05
