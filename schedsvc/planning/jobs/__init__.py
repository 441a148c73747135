"""Keeps a job's replicas running, and rolls its changes out.

    desired        what one group should look like, read from its job
    verdict        the steps that a seat can need, and how seats are counted
    seats          one name's records, and the steps that either of its seats can need
    succession     the steps by which a successor takes over
    replica_diff   a pure function from the goal, those records and the time to the next step
    replica_index  each seat's verdict, their counts, and the steps that wait for a turn
    steps          carries a step out on a draft
    reconcile      takes steps as far as the update policy allows, then moves the rollout on
    exits          remembers failures and finished work, in the commit that reports them
    commands       what callers do to a job: put, stop, promote, pause, resume, fail and revert
    scaling        which indexes a group has once its count changes
    status         the counts and reasons that callers see
    difference     what a put changes

A name has two *seats*: one for its regular holder and one for a canary. With `max_surge`, the
holder's *successor* starts in the canary's seat, and is promoted once it is healthy.
"""
