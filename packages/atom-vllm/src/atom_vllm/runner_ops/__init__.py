"""What vLLM's model runner does in Triton, done in NumPy on the same memory.

Parameter names are vLLM's, since it passes some by keyword. A request's state lives in the row `idx_mapping[i]`.
"""
