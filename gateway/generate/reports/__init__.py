"""What a finished reply says of its values: confidences, spans, closings and options."""
