"""Obeys a client's messages as a PostgreSQL backend would.

Read `backend.py` first, which has a method for each message, and then what a statement meets:

    actions         what its text asks for
    runner          does that; `queries` is for those that the shards run
    answers         its rows, which `window` lets a portal or a cursor move over
    reply           sends them

These are what a client keeps between its statements:

    transaction     whether one is open, by BEGIN or for a script or a pipeline
    named           its prepared statements and portals, which `own_state` shows to SQL
    cursors         DECLARE, FETCH and MOVE
    settings        SET and SHOW; `defaults` has the shards' own values, and `startup` the first
    locks           advisory locks that outlast a transaction

`interrupts` is for cancel requests and `statement_timeout`, and `notices` for RAISE NOTICE.
"""
