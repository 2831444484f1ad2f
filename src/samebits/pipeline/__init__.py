"""Pipeline stages: each is a process that runs a part of the program, and passes the residual on."""
