cimport cython

cdef int _STEPS_PER_PAUSE


@cython.final
cdef class _Trie:
    cdef readonly dict children, bindings


@cython.final
cdef class Topic:
    cdef _Trie _root
    cdef object _vocabulary

    @cython.locals(
        positions_of=dict, stack=list, branch=_Trie, steps=int, end=object, reached=object
    )
    cdef _search(self, key, dict found, pause)


cdef list _words(key)
