"""The protocol between the server and the sites: messages, encodings, certificates and masking."""
