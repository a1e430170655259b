from jumpd.core.login_timer import LoginTimer


def test_each_reply_earns_another_timeout_up_to_the_limit():
    timer = LoginTimer(100, 8)
    assert timer.deadline == 108
    timer.progressed(107)
    assert (timer.deadline, timer.over_limit) == (115, False)
    timer.key_offered(107)
    assert timer.deadline == 123
    timer.progressed(215)
    assert (timer.deadline, timer.over_limit) == (220, True)


def test_a_persons_time_counts_towards_neither_bound():
    timer = LoginTimer(0, 8)
    timer.pause(5, 120)
    timer.pause(50, 600)
    assert (timer.deadline, timer.over_limit) == (605, False)
    timer.progressed(505)
    assert timer.deadline == 513
    timer.progressed(619)
    assert timer.deadline == 620


def test_a_way_that_stands_still_puts_off_a_reply_but_not_the_limit():
    timer = LoginTimer(0, 8)
    timer.postpone(5)
    assert timer.deadline == 13
    timer.postpone(500)
    assert timer.deadline == 120
