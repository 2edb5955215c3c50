margin: 2
