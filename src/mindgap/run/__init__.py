"""Turn a config into a finished run in a folder, load such a run again, and run sweeps of them.

A run passes through these modules in order:

1. `init_from` resolves the user's overrides into a config, with what the run inherits from `init`.
2. `plan` reads the data and cuts them into tasks. It needs no torch, so mistakes show quickly.
3. `job` locks the folder, and decides whether to reuse, resume or replace what is there.
4. `fit` builds the Lightning objects, trains, and writes the results. Start reading there.
"""
