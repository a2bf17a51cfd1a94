"""Where the stages run: start-up, provisioning, repair and drains."""
