"""Makes room for work that does not fit, by the six promises in docs/queues.md.

    phases      the steps of one preemption, from the top down: start here
    eligibility whose work may be taken at all
    rights      which sets of it (promises 1, 2, 3 and 5)
    victims     a set of victims, and what it takes from each queue
    stability   keeps queues from evicting each other in turn (promise 3)
    harm        which of two sets is better (promise 4)
    lenders     the queues that could give, in order
    candidates  the possible victims, graded
    bounds      the least harm that each node could cost, for all nodes at once
    search      room for a task or a gang, through `greedy` and `whole_gang`
    room_sums   rules out most of the sets that `whole_gang` would try
    shortlist   spares alike tasks of one request a look at every node
    node        the best victims on one node
    gaps        what a node lacks, and the least harm that could make up for it
    way         tries a set of victims on a fork
    commit      checks an outcome against the present state, and hands it to the applier
    findings    why there is no room
    precheck    spares a backlog the searches that are sure to fail

Arithmetic spares the search most trials, but only the applier's own checks, on a fork, decide
whether a set of victims is enough.
"""
