from cotal_sync._rules.lifecycle import Lifecycle


def test_the_exit_stops_an_endpoint_only_if_the_application_has_not():
    running, stopped = Lifecycle(), Lifecycle()
    stopped.request_stop()
    for lifecycle in (running, stopped):
        lifecycle.request_stop(exiting=True)
    assert (running.stopped_by_exit, stopped.stopped_by_exit) == (True, False)
