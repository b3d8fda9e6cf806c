"""The built-in ops' implementations for OpenCL, where no block may wait for another, and a shuffle may cost a barrier.

Each module has the name of the references' module, and is imported with it. They register as a vendor's would.
"""

NAME = "gridwork.opencl"
