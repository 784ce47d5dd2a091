"""Times ops and whole models beside stock code, for `hub-kernels bench`, the demo and the scripts in benchmarks/."""
