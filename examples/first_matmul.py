"""Why is the first matmul so slow, and the second still slower than the rest?"""

import truelap

SETUP = """
import torch
device = "cuda" if torch.cuda.is_available() else "cpu"
a, b = torch.randn(10000, 500, device=device), torch.randn(500, 200, device=device)
"""

print(truelap.cold_start("c = a @ b", SETUP))
