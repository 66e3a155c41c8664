"""Training: from responses and their advantages to new weights.

learner.py             Start here. `Learner` owns the weights, the optimizer and the step count.
                       `Learner.prepare` computes the loss's denominator.
targets.py             The advantages and other columns that an update trains on.
packing.py             Packs responses into rows, with each prompt once per row.
objective.py           The contract of a loss plug-in, the loss of a packed row, and its gradient.
optimizer.py           Clipping, the optimizer plug-in, the learning rate and float16's loss scale.
critic_and_teacher.py  The critic and the teacher, which are learners too.
memory.py              Estimates an update's memory.
"""
