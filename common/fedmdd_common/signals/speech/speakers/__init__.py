"""Who speaks when in a recording, and which of the speakers is the patient."""
