"""Keeps a job's replicas running, and rolls its changes out.

    goal       what one group should look like, read from its job
    seats      a pure function from a goal, one name's records and the time to the next step
    roster     the name index of a group: each seat's verdict, their counts, the lines for a turn
    steps      carries a step out on a draft
    reconcile  takes steps within the budgets, then moves the rollout on
    exits      remembers failures and finished work, in the commit that reports them
    commands   what callers do to a job: put, stop, promote, pause, resume, fail and revert
    census     the counts and reasons that callers see
    difference what a put changes

A name has two *seats*: one for its regular holder and one for a canary.
"""
