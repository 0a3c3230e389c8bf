"""Run the stages of a batch job from the client.

`terminals` starts a `job`. `diverting` writes the records that failed, and `report` and `progress`
show what the job did.
"""
