cdef _await(sent)
cdef _verdict(answer)
