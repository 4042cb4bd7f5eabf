cimport cython

cdef int STEPS_PER_PAUSE, _LONGEST_WORD

cdef class _Search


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
    @cython.locals(search=_Search)
    cpdef list match(self, key, headers, more_keys=*, pause=*)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class _Search:
    cdef list found
    cdef Topic _topic
    cdef object _pause, _end
    cdef int _steps
    cdef set _seen
    cdef str _key
    cdef dict _positions

    @staticmethod
    @cython.locals(search=_Search)
    cdef _Search begin(Topic topic, pause, bint has_more_keys)
    cdef add_matches(self, str key)
    @cython.locals(key=str, stop=Py_ssize_t, rest=_Branch, child=_Branch)
    cdef _descend(self, _Branch branch, Py_ssize_t taken, Py_ssize_t start)
    # Positions stay Python's numbers, since a key may have more words than C's have bits.
    @cython.locals(positions=dict, children=dict, fewer=dict)
    cdef _spread(self, _Branch branch, object first)
    @cython.locals(at=object, length=object)
    cdef dict _word_positions(self)
    cdef _take(self, _Branch branch)
    cdef _count_step(self)


cdef list _words(key)
