"""Measures the planner's candidates on random shapes, fits the cost model, and checks it.

python -m bench.costs measure fit.jsonl --seed 1 --shapes 1000
python -m bench.costs fit fit.jsonl
python -m bench.costs measure held-out.jsonl --seed 2
python -m bench.costs check held-out.jsonl

With --quantized the products are scaled and mixed-width ones, and only their own costs are fitted.
"""
