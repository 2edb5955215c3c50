from mindgap.data.timeline import Timeline


def test_looks():
    assert Timeline([4, 3, 6]).evaluation_steps(every=5, dense=2) == [4, 5, 6, 7, 8, 9, 10, 13]
    assert Timeline([0, 3]).evaluation_steps(every=100, dense=1) == [0, 1, 3]
