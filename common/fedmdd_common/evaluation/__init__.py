"""Result records, subgroups and the demographic baseline, shared by local and federated evaluation."""
