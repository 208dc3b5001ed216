"""Repairs of C++ and CUDA sources that were written for an older torch, CUDA or compiler."""
