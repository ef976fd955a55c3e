"""All that knows Qiskit. It is imported only once there is a `QuantumCircuit` to read."""
