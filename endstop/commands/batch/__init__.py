"""`endstop batch`, and the planning and running of a job, which `eval` and `fit` use too."""
