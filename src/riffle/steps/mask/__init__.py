"""Put fixed placeholders in place of e-mail and IP addresses."""
