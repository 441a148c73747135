"""Who gets room that is too small for all that waits."""

from collections import Counter

import pytest

from schedsvc.model.allocation import Event
from schedsvc.model.workload import Queue
from schedsvc.planning.queues import put_queues
from schedsvc_client import GPU, node, queue
from tests.planning.support import World, gang, lone, names, several


def placed(gpus, queues, work, running=()):
    """Nothing preempts, so the order of turns alone decides."""
    world = World([node("n", gpus=gpus, cpu=64)], queues)
    world.schedule(list(running))
    for each in work:
        each.terms.never_preempts = True
    world.enqueue(work)
    world.settle()
    return Counter(name.rstrip("0123456789") for name in names(world.allocations()))


def of_user(user, count, **options):
    return several(user, count, terms={"user": user}, **{"gpus": 1} | options)


def test_a_higher_queue_gets_the_surplus_first_but_no_other_s_quota():
    queues = [queue("low", quota={GPU: 2}), queue("high", priority=1)]
    work = [*several("low", 8, queue="low", gpus=1), *several("high", 8, queue="high", gpus=1)]
    assert placed(8, queues, work) == {"low": 2, "high": 6}


def test_a_large_request_does_not_pass_small_ones_because_it_is_older():
    work = [gang("large", 7, {"gpus": 1}, queue="a"), *several("small", 4, queue="b", gpus=1)]
    assert placed(8, [queue("a"), queue("b")], work) == {"small": 4}


def test_a_queue_that_wants_little_is_not_last_for_that():
    work = [*several("many", 8, queue="a", gpus=1), lone("one", "b", gpus=1)]
    hog = lone("hog", gpus=14, terms={"non_preemptible": True})
    assert placed(16, [queue("a"), queue("b")], work, [hog]) == {"hog": 1, "many": 1, "one": 1}


def test_the_user_who_has_least_goes_first():
    running = several("old", 3, gpus=1, terms={"user": "ada"})
    work = [*of_user("ada", 9), *of_user("bob", 9), *several("nobody", 9, gpus=1)]
    assert placed(12, [], work, running) == {"old": 3, "ada": 1, "bob": 4, "nobody": 4}


def test_users_share_by_capacity_and_not_by_count():
    assert placed(8, [], [*of_user("ada", 8, gpus=2), *of_user("bob", 8)]) == {"ada": 2, "bob": 4}


def test_priority_comes_before_users_turns():
    assert placed(4, [], [*of_user("ada", 4), *of_user("bob", 3, priority=1)]) == {
        "ada": 1,
        "bob": 3,
    }


def test_a_queue_may_keep_the_order_of_arrival():
    queues = [queue("default", skip_user_turns=True)]
    assert placed(4, queues, [*of_user("ada", 4), *of_user("bob", 4)]) == {"ada": 4}


def test_a_gang_s_replacement_goes_before_new_work_and_its_extras_do_not():
    world = World([node("n", gpus=2)], [queue("a"), queue("b", priority=1)])
    members = gang("g", 3, {"gpus": 1}, queue="a", min_tasks=2, never_preempts=True)
    world.enqueue(members)
    world.settle()
    world.enqueue(several("new", 2, queue="b", gpus=1, terms={"never_preempts": True}))
    world.report(world.allocations()[:1], Event.FAILED)
    world.enqueue(members)
    world.register([node("n", gpus=3)])
    world.settle()
    assert [name[0] for name in names(world.allocations())] == ["g", "g", "n"]


@pytest.mark.parametrize(("cap", "first"), [(5, "early"), (None, "loud")])
def test_a_cap_on_priority_reorders_work_that_already_waits(cap, first):
    world = World([], [queue("lab"), queue("q", parent="lab")])
    meek = {"never_preempts": True}
    world.enqueue([lone("early", "q", 5, meek, gpus=1), lone("loud", "q", 9, meek, gpus=1)])
    world.settle()
    world.write(lambda draft: put_queues(draft, [Queue("lab", max_priority=cap)]))
    world.register([node("n", gpus=1)])
    world.settle()
    assert names(world.allocations()) == [first]
