"""Generation: the sampler, its scheduler on the host, and its engine on the devices.

sampler.py         Start here. `Sampler` owns all the rest, and takes the new weights.
scheduler.py       Which responses decode, which are preempted, and which groups train. It also
                   measures staleness and the bubble ratio.
schedules.py       How many prompts are drawn and which groups train: ours, and a user's.
generation.py      Sampling given prompts to their end, outside the schedule.
ahead.py           The thread and the copy of the weights for sampling during an update.
recorder.py        Adds decoded tokens to their responses, and finds stop strings.
interfaces.py      What the scheduler needs of an engine, an environment and the prompts.
engine.py          Continuous batching over a paged KV cache, and what happens when it is full.
device_state.py    The engine's arrays on the devices, and its queue of prefills.
kv_cache.py        Which sequence has which pages of the KV cache, and the layout of its arrays.
forward_passes.py  The compiled prefill and decode programs.
sampling.py        Temperature, top-k and top-p.
capacity.py        The size of the KV cache, and the bucket sizes.
placement.py       How the weights are sharded and laid out for decoding.
jetstream/         JetStream's engines under our scheduler, and our engine in its server.
"""
