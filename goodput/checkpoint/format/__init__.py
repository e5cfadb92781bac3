"""The files of a snapshot or a checkpoint, and the checks that they are whole.

A rank that holds what it held when it saved reads the manifest, its own files, and those of the ranks that store shares
of its replicated tensors. Any other reads the index too.

Keys that start with `goodput:` are not the script's, and each may be absent:

    parameters.*      an optimizer's parameters that are in no module, such as fp32 master weights
    gradients.*       gradients that outlast a step
    late_gradients    those of tensors that were put in a dict after `attach`
    kinds             what kind of value is attached under each name
    links             for each value, by the position of its arrays and objects in a depth-first walk: which were there
                      at `attach`, which are one object, and which tensors are views
    hyperparameters   those that the script gave at `attach`
    ddp               the order of each DDP module's gradients
    stages            the steps at which the script's earlier trainers ended
    apart             the ranks have taken different numbers of steps, and each stores its own weights
    layout            a digest of the keys and shards that the rank held
    partners          the ranks that store shares of its replicated tensors
    copy:*            the rank's own copy of a tiny replicated tensor, such as a step counter; or its empty shard
    shares            digests of the tensors that this rank divided with its replicas
"""
