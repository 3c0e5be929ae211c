"""The paper's estimators. Start at `hardtth`, which is Algorithm 1.

- `hardtth`, `baselines`: the algorithms. `methods` is the table that dispatches them by name.
- `block_tensor`, `packed`, `implicit`: the tensors that they run on. `backend` selects one by cost.
- `unfolding`, `basis`, `parity`: truncated SVDs, their results, and the coordinates of factors.
- `contractions`, `pair_initialization`: the passes over the samples behind `implicit`.
- `train`: the result, a sum of Kronecker products.
- `rank_rules`, `noise`, `theorem`: rank selection and the paper's theory.
"""
