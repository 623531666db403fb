"""The tools with which Python becomes machine code for this CPU."""
