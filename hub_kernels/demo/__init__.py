"""`hub-kernels demo`: a real model on stock code and on ours."""
