cimport cython

cdef int STEPS_PER_PAUSE


@cython.final
cdef class _Branch:
    cdef dict bindings, after_word
    cdef _Branch after_star, after_hash

    cdef _Branch child(self, word)
    cdef set_child(self, word, _Branch child)
    cdef bint is_leaf(self) except -1


@cython.final
cdef class Topic:
    cdef _Branch _root
    cdef dict _vocabulary

    @cython.locals(branch=_Branch, child=_Branch)
    cpdef add(self, binding)
    @cython.locals(branch=_Branch, child=_Branch)
    cpdef remove(self, binding)
    @cython.locals(branch=_Branch, found=list)
    cpdef match(self, key, headers, more_keys=*, pause=*)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class _Search:
    cdef list _found, _words
    cdef dict _positions, _vocabulary
    cdef object _pause
    cdef int _steps

    @staticmethod
    @cython.locals(search=_Search)
    cdef list run(Topic topic, key, pause)
    @cython.locals(words=list, rest=_Branch, child=_Branch)
    cdef _descend(self, _Branch branch, Py_ssize_t at)
    # Positions stay Python's numbers, since a key may have more words than C's have bits.
    @cython.locals(length=object, end=object, positions=dict, children=dict, fewer=dict)
    cdef _spread(self, _Branch branch, object first)
    @cython.locals(at=object)
    cdef dict _word_positions(self)
    cdef _count_step(self)


cdef list _words(key)
