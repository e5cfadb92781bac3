"""The leader: the one agent that decides for the job and writes its ledger.

    term                     holds the lease, the connections and the ledger, and runs a `Leader`
    leader                   the main loop: gather nodes, restore, run an attempt, decide, and repeat
    attempt                  follows one start of the workers to its end
    node_pool                owns the state of each node
    checkpoint_coordinator   owns the snapshots, and moves them to peers and to storage
    role_scheduler           owns the placement of other roles' replicas
    role_urls                waits for the URLs that the workers name, and follows them
    monitors/                watch an attempt for hangs, stragglers and corruption

Each piece of state has one owner, and the others change it only through that owner's methods.

Each attempt's workers get a fresh store, since they add no prefix of their own and would read the addresses of dead
peers. A node is told only where its own ranks' shards are, and its workers ask the leader's node for any others, so a
restart's messages grow with the nodes and not with their square.

A new leader reads a saved summary of the ledger and the events since. It waits for every node that was active or spare,
for as long as they keep coming.
"""
