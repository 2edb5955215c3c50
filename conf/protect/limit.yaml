max_move: 0.1
