"""What the grid and the particles share: a belief as weighted nodes, with the history that defines it.

The two engines differ only in where they put the nodes. Values on nodes have the axes (*nodes, islands).
"""
